"""The storage of `Records`, `Scenes` and `Posteriors`. All three read Arrow files of records."""
