# python make_source.py && shardyard build && python read.py
datasets:
  readings:
    recipe: "sensor_logs:SensorLogs"
    source: data/{split}
    splits: [train, test]
    params: {length: 16}
