"""The storage of `Windows` and `Rollout`.

`opening` turns their arguments into a reader of normalised states. There is one reader for a source
`in_place`, and one for a `remote` release. The reader of a local release is in the store package,
because builds use it too.
"""
