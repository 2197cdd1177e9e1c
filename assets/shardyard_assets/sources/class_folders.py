"""A folder for each class, with that class's images anywhere below it."""

from shardyard_assets.files import file_input, is_image, keys_for, portable, walk
from shardyard_assets.inputs import Listing
from shardyard_assets.sources.request import Request
from shardyard_assets.sources.splits import usual_split
from shardyard_store.errors import SourceError


def recognises(request: Request) -> bool:
    return request.path.is_dir()


def list_samples(request: Request) -> Listing:
    root = request.path
    tree = walk(root)
    classes = [folder for folder in tree.folders if "/" not in folder]
    if classes and all(map(usual_split, classes)):
        raise SourceError(
            f"The folders in {root} look like splits, not classes. In the catalog, end `source` "
            f"with /{{split}} and set `splits: [{', '.join(classes)}]`."
        )
    names = [name for name in tree.files if is_image(name)]
    if empty := sorted(set(classes) - {name.partition("/")[0] for name in names}):
        raise SourceError(
            f"The class folder {root / empty[0]} holds no images. Add some, or remove the folder."
        )
    labels = {folder: {"label": portable(folder)} for folder in classes}
    inputs = []
    for key, name in zip(keys_for(names), names, strict=True):
        folder, inside, _ = name.partition("/")
        sample = file_input(key, root, name, labels[folder] if inside else {})
        inputs.append(sample if inside else sample._replace(problem="it lies in no class folder"))
    return Listing(inputs, [portable(name) for name in tree.files if not is_image(name)])
