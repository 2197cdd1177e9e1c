"""Decoding regions of JPEGs on a device, with nvImageCodec.

A GPU's hardware decoder and its CUDA decoder give different pixels, and by default the library
shares a batch between them by load. So only one of them is used: the hardware's, if there is one.
"""

import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import simplejpeg
import torch

from shardyard_loaders.datasets.images.crops import Box
from shardyard_store.errors import UsageError, needs_extra
from shardyard_store.formats.images.decoding import decode_image

File = npt.NDArray[np.uint8]

_BACKENDS = {
    "cuda": {"HW_GPU_ONLY": "hardware", "HYBRID_CPU_GPU": "CUDA"},
    "cpu": {"CPU_ONLY": "libjpeg-turbo"},
}
_MAX_THREADS = 4
_per_thread = threading.local()


def device_decoder(device: torch.device) -> "DeviceDecoder":
    """Return this thread's decoder for a device. The library's decoders are not thread-safe."""
    decoders: dict[tuple[int, torch.device], DeviceDecoder] = vars(_per_thread)  # type: ignore[assignment]
    if (key := (os.getpid(), device)) not in decoders:
        decoders[key] = DeviceDecoder(device)
    return decoders[key]


def import_nvimgcodec() -> Any:
    with needs_extra("nvimgcodec", "decode='gpu'"):
        import nvidia.nvimgcodec as library
    return library


class DeviceDecoder:
    """On the CPU it runs the same calls with the library's CPU backend, for tests and debugging."""

    def __init__(self, device: torch.device) -> None:
        self._library = library = import_nvimgcodec()
        self._device = device
        self._params = library.DecodeParams(apply_exif_orientation=False)
        on_gpu = device.type == "cuda"
        model = torch.cuda.get_device_name(device) if on_gpu else "the CPU"
        probe = np.frombuffer(simplejpeg.encode_jpeg(np.zeros((256, 256, 3), np.uint8)), np.uint8)
        threads = min(_MAX_THREADS, max(1, (os.cpu_count() or 1) - 1))  # it warns of taking all
        failure = None
        for kind, name in _BACKENDS[device.type].items():
            policy = library.LoadHintPolicy.IGNORE
            try:
                self._decoder = library.Decoder(
                    device_id=device.index if on_gpu else library.NVIMGCODEC_DEVICE_CPU_ONLY,
                    max_num_cpu_threads=threads,
                    backends=[library.Backend(getattr(library.BackendKind, kind), 1.0, policy)],
                    options=":fancy_upsampling=1",  # as libjpeg
                )
                if self._decode([probe], [Box(16, 16, 128, 128)])[0] is not None:
                    self.name = f"nvImageCodec {library.__version__}, {name}, on {model}"
                    return
            except RuntimeError as error:
                failure = error
        raise UsageError(
            f"decode='gpu': nvImageCodec has no JPEG decoder for {model}. It needs nvJPEG, which "
            "the extra 'nvimgcodec' brings. Install that, or leave `decode` out."
        ) from failure

    def decode(self, files: Sequence[File], boxes: Sequence[Box]) -> list[torch.Tensor]:
        """Return each intact JPEG's box as uint8 (H,W,3), for use on the current stream."""
        regions = []
        for file, box, image in zip(files, boxes, self._decode(files, boxes), strict=True):
            if image is None:  # the decoder does not take its size or subsampling
                image = decode_image(file.tobytes(), exif=False)[box.slices]
            elif self._device.type == "cpu":
                image = np.asarray(image)
            regions.append(torch.as_tensor(image, device=self._device))
        return regions

    def _decode(self, files: Sequence[File], boxes: Sequence[Box]) -> list[Any]:
        library, device = self._library, self._device
        # A region refers to its whole stream, so both are kept until the decoder has finished.
        wholes = list(map(library.CodeStream, files))
        regions = [
            whole.get_sub_code_stream(region=library.Region(top, left, top + height, left + width))
            for whole, (top, left, height, width) in zip(wholes, boxes, strict=True)
        ]
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
        images: list[Any] = regions and self._decoder.decode(
            regions, params=self._params, cuda_stream=stream
        )
        return images
