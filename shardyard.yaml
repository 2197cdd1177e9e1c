# The demo catalog. `shardyard demo` writes its sources into demo/.
store: demo/store
datasets:
  digits:
    recipe: images
    source: demo/digits/{split}
    splits: [train, test]
    params: {max_count: 400}
    checks: {leakage: error}
