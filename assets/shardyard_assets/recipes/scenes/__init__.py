"""The `scenes` recipe, whose featuriser turns a raw HoHo scene into a labelled point cloud."""
