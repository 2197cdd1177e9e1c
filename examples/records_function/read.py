"""Prints the batches of the release."""

from shardyard_loaders import Loader, Records

if __name__ == "__main__":
    with Loader(Records("words"), batch_size=3, shuffle=False) as loader:
        for batch in loader:
            print(batch["key"], batch["count"].tolist(), [len(f) for f in batch["frequencies"]])
