"""The `scenes` recipe and its featuriser: a raw HoHo scene becomes a labelled point cloud."""
