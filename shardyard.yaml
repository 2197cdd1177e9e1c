# The demo catalog. `shardyard demo` writes its sources into demo/.
store: demo/store
datasets:
  digits:
    recipe: images
    source: demo/digits/{split}
    splits: [train, test]
    params: {max_count: 400}
    checks: {leakage: error}
  digit_latents:  # the demo trains this small VAE on the digits
    recipe: posteriors
    from: digits
    splits: [train, test]
    params: {encoder: "shardyard.demo.vae:load", weights: demo/digits_vae.pt}
  curated_digits:  # a view, which copies no image; the demo joins it with the latents
    recipe: view
    from: digits
    params:
      columns: {text: "'a handwritten ' || label"}
      dedupe: {by: content_hash}
    splits: {train: {}, val: {from: train, share: 0.05}, test: {}}
  synthetic_houses:  # rendered by Shardyard in HoHo's layout; no real roof is among them
    recipe: scenes
    source: demo/synthetic_houses/{split}
    splits: [train, validation]
    params: {n_pts: 2048, cache_version: sem_v11}
    checks: {leakage: error}
  synthetic_ocean:  # drifting patches in OM4's layout; no real ocean behaves so
    recipe: grid
    source: demo/synthetic_ocean.zarr
    splits:
      train: {end: 2002-01-01}
      val: {start: 2002-01-01}
    params: {prognostic: [thetao_0, thetao_1], boundary: [hfds], max_count: 36}
    checks: {leakage: error}
