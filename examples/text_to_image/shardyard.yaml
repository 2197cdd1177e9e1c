datasets:
  web:
    recipe: images
    source: data/urls.csv
    params: {url_column: url, allow_private_urls: true}  # only because the server is this machine
    checks: {max_rejected: 0.2}
  hashes: {recipe: features, from: web, params: {model: phash}}
  scores:
    recipe: features
    from: web
    params: {model: "stand_ins:load_scorer", size: 64}
  clean:
    recipe: view
    from: web
    params:
      join: {scores: scores, hashes: hashes}
      where: scores.sharpness > 0.15 and least(width, height) >= 64
      columns: {sharpness: scores.sharpness}
      dedupe: {by: hashes.phash}
    splits: {train: {}, val: {from: train, share: 0.1}}
  latents:
    recipe: posteriors
    from: clean
    params: {encoder: "stand_ins:load_vae", buckets: [[64, 64], [48, 80], [80, 48]]}
  states:
    recipe: features
    from: clean
    params:
      model: "stand_ins:load_text_encoder"
      args: {width: 16}
      inputs: [text]
      dtype: bfloat16
