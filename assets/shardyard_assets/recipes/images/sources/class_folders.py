"""Sources with a folder for each class, whose images may be at any depth below it."""

from shardyard_assets.inputs.listing import Listing
from shardyard_assets.inputs.walking import file_input, is_image, keys_for, normalize_name
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_store.errors import SourceError


def list_samples(request: SourceRequest) -> Listing:
    root = request.folder
    files, folders = request.contents
    names = [name for name in files if is_image(name)]
    classes = {name.partition("/")[0] for name in names if "/" in name}
    if empty := sorted({folder for folder in folders if "/" not in folder} - classes):
        raise SourceError(
            f"The class folder {root / empty[0]} holds no images. Add some, or remove the folder."
        )
    labels = {folder: {"label": normalize_name(folder)} for folder in classes}
    inputs = []
    for key, name in zip(keys_for(names), names, strict=True):
        folder, inside, _ = name.partition("/")
        sample = file_input(key, root, name, labels[folder] if inside else {})
        inputs.append(sample if inside else sample._replace(problem="it lies in no class folder"))
    return Listing(inputs, [normalize_name(name) for name in files if not is_image(name)])
