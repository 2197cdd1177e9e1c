"""The storage of `Windows`, `Rollout` and `open_xarray`.

`opening` turns their arguments into a reader of normalised states. There is one reader for a source
`in_place`, and one for data that is `released`. Most of the latter is in the store package, because
exports use it too.
"""
