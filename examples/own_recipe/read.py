"""Prints the shape of each batch of the release."""

from shardyard_loaders import Loader, Records

if __name__ == "__main__":
    with Loader(Records("readings", split="train"), batch_size=4) as loader:
        for batch in loader:
            print(tuple(batch["readings"].shape))
