# The demo catalog. `shardyard demo` writes its sources into demo/.
store: demo/store
datasets:
  digits:
    recipe: images
    source: demo/digits/{split}
    splits: [train, test]
    params: {max_count: 400}
    checks: {leakage: error}
  synthetic_houses:  # rendered by Shardyard in HoHo's layout; no real roof is among them
    recipe: scenes
    source: demo/synthetic_houses/{split}
    splits: [train, validation]
    params: {n_pts: 2048, cache_version: sem_v11}
    checks: {leakage: error}
