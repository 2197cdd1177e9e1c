datasets:
  pets:
    recipe: images
    source: data/pets
    params:
      max_count: 4
    checks:
      max_rejected: 10%
      leakage: error
      duplicates: warn
      max_shrink: 0.5
    schedule: 0 3 * * *
    verify: '@weekly'
  web:
    recipe: tars
    source: data/web
  words:
    recipe: records
    source: data/words
    params:
      function: counter:count
  houses:
    recipe: scenes
    source: data/houses
    params:
      n_pts: 64
  moves:
    recipe: posteriors
    source: data/moves
    params:
      max_count: 6
  latents:
    recipe: posteriors
    from: pets
    params:
      encoder: pixels:load
  ocean:
    recipe: grid
    source: data/ocean.zarr
    params:
      prognostic:
      - zos
      - thetao_2
      - thetao_0
      - sea_ice
      boundary:
      - hfds
      max_count: 7
