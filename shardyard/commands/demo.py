"""`shardyard demo`"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from shardyard.terminal import say
from shardyard_store.errors import ShardyardError, UsageError, needs_extra
from shardyard_store.io.locate import CATALOG_NAME


def demo(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The folder for the demo's files.")
    ] = Path("shardyard-demo"),
) -> None:
    """Build the demo catalog offline, then train briefly on two ranks."""
    from shardyard.commands.build import build
    from shardyard.commands.init import write_workspace
    from shardyard_assets.catalog import load_catalog

    with needs_extra("demo", "The demo"):
        from shardyard.demo import vae
        from shardyard.demo.digits import write_digits
        from shardyard.demo.houses import write_houses
        from shardyard.demo.ocean import write_ocean

    catalog, sources = Path(os.path.abspath(folder / CATALOG_NAME)), folder / "demo/digits"
    houses = folder / "demo/synthetic_houses"
    ocean = folder / "demo/synthetic_ocean.zarr"
    try:
        if not catalog.exists():
            folder.mkdir(parents=True, exist_ok=True)
            catalog.write_bytes(
                resources.files("shardyard.demo").joinpath("catalog.yaml").read_bytes()
            )
        datasets = load_catalog(catalog).datasets
        digits = datasets.get("digits")
        if not digits or Path(digits.splits[0].location).parent != catalog.parent / "demo/digits":
            raise UsageError(f"{catalog} is not the demo's catalog. Choose another folder.")
        write_workspace(folder)
        say(f"Writing scikit-learn's handwritten digits as class folders, in {sources}")
        write_digits(sources)
        say(f"Rendering synthetic houses as tars, in {houses}")
        write_houses(houses)
        say(f"Simulating a synthetic ocean as a Zarr store, in {ocean}")
        write_ocean(ocean)
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}.") from error
    if not (weights := folder / "demo/digits_vae.pt").exists():
        say("Building the digits through Dagster, and training a small VAE on them")
        build(["digits"], catalog=catalog)
        first, last = vae.train("digits", digits.store, weights)
        say(f"Its squared error per pixel fell from {first:.3f} to {last:.3f}. Saved {weights}")
    say("Building through Dagster")
    build(catalog=catalog)
    # An existing catalog is never rewritten, and may lack the view.
    images = "curated_digits" if "curated_digits" in datasets else "digits"
    say(f"Training under torchrun, on two ranks, on {images} joined with digit_latents")
    _train(images, digits.store)
    option = (
        ""
        if catalog.parent == Path.cwd()
        else f" --catalog {shlex.quote(os.path.relpath(catalog))}"
    )
    say()
    say(f"To see the build in Dagster's UI, run: {_shardyard_command()} ui{option}")


def _train(ref: str, store: str) -> None:
    # The rendezvous uses files, because torch's TCP store listens on every interface.
    environment = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "OMP_NUM_THREADS": "1",
    }
    with tempfile.TemporaryDirectory() as rendezvous:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        torchrun += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]
        torchrun += [f"--rdzv-endpoint={rendezvous}/agent", "--local-addr=127.0.0.1"]
        script = ["-m", "shardyard.demo.train", ref, store, f"file://{rendezvous}/ranks"]
        # Only torchrun can stop its ranks. Its own session keeps Ctrl-C from reaching it, so it
        # gets exactly one signal, from here, and time to clean up.
        with subprocess.Popen(
            [*torchrun, *script], env=os.environ | environment, start_new_session=True
        ) as agent:
            try:
                agent.wait()
            finally:
                agent.terminate()
                agent.wait()
        if agent.returncode:
            raise ShardyardError("Training failed; its output is above.")


def _shardyard_command() -> str:
    """The command by which the user can run Shardyard. `make demo` activates no environment."""
    script = Path(sys.executable).with_name("shardyard")
    if shutil.which("shardyard") == str(script) or not script.exists():
        return "shardyard"
    return shlex.quote(
        os.path.relpath(script) if script.is_relative_to(Path.cwd()) else str(script)
    )
