datasets:
  photos:
    recipe: images
    source: data/photos
    params:
      max_count: 8
  hashes:
    recipe: features
    from: photos
    params:
      model: phash
  clean:
    recipe: view
    from: photos
    params:
      join:
        hashes: hashes
        new: data/captions.csv
      where: stars > 0
      columns:
        text: coalesce(new.caption, text)
        score: stars / 2
      dedupe:
        by: hashes.phash
    splits:
      train: {}
      val:
        from: train
        share: 0.2
  latents:
    recipe: posteriors
    from: clean
    params:
      encoder: stand_ins:encoder
      buckets:
      - - 8
        - 12
      - - 12
        - 8
  letters:
    recipe: features
    from: clean
    params:
      model: stand_ins:letters
      inputs:
      - text
      dtype: bfloat16
  pets:
    recipe: images
    source: data/pets/{split}
    splits:
    - train
    - test
  pet_latents:
    recipe: posteriors
    from: pets
    params:
      encoder: stand_ins:encoder
  poems:
    recipe: images
    source: data/poems
  notes:
    recipe: tars
    source: data/notes
  odd_notes:
    recipe: view
    from: notes
    params:
      where: text::int % 2 = 1
      columns:
        again: repeat(key, 2)
  note_names:
    recipe: features
    from: notes
    params:
      model: stand_ins:names
      inputs:
      - text
  weather:
    recipe: grid
    source: data/weather.nc
    params:
      prognostic: &id001
      - z@500
      - z@850
      - t2m
      means: data/means.nc
      stds: data/stds.nc
      boundary:
      - sin_hour
      static:
      - orography
  half:
    recipe: grid
    source: data/weather.nc
    params:
      prognostic: *id001
      means: data/means.nc
      stds: data/stds.nc
      dtype: float16
  gappy:
    recipe: grid
    source: data/gappy.nc
    params:
      prognostic: *id001
      means: data/means.nc
      stds: data/stds.nc
      gaps: skip
  listed:
    recipe: images
    source: data/pets/train
    params:
      max_count: 4
  listed_view:
    recipe: view
    from: listed
    params:
      where: key not like '%1'
