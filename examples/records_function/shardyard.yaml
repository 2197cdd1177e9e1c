# python make_source.py && shardyard build && python read.py
datasets:
  words:
    recipe: records
    source: data/{000..001}.tar
    params: {function: "features:count_words", args: {lower: true}}
    checks: {max_rejected: 0.2}   # a dropped sample counts as rejected
