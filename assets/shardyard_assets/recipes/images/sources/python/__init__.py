"""Sources that are Python datasets: the user's own, torchvision's and CLIP_benchmark's."""
