"""PyTorch's DataLoader with torchvision on directories of JPEG crops. Prints examples per second.

It does what our light augmentation does, on uint8 and with one flip for all of an example's crops.
"""

import sys
import time
from pathlib import Path

import torch
from PIL import Image
from torchvision.io import decode_image
from torchvision.transforms import InterpolationMode, v2


class CropDataset(torch.utils.data.Dataset):
    def __init__(self, directory: Path, size: int, backend: str) -> None:
        self.examples = list(zip(*(sorted(stream.iterdir()) for stream in directory.iterdir()), strict=True))
        self.backend = backend
        affine = v2.RandomAffine(10, (0.1, 0.1), (0.9, 1.1), interpolation=InterpolationMode.BILINEAR)
        self.transform = v2.Compose([v2.Resize((size, size)), affine, v2.ColorJitter(0.2, 0.2), v2.PILToTensor()])

    def __len__(self) -> int:
        return 1000 * len(self.examples)  # One long epoch, so that no worker restarts.

    def __getitem__(self, index: int) -> list[torch.Tensor]:
        read = Image.open if self.backend == "pillow" else decode_image
        crops = [self.transform(read(str(file))) for file in self.examples[index % len(self.examples)]]
        return [crop.flip(-1) for crop in crops] if torch.rand(()) < 0.5 else crops


def main(directory: str, backend: str, *numbers: str) -> None:
    size, batch_size, worker_count, warmup_steps, steps = map(int, numbers)
    crops = CropDataset(Path(directory), size, backend)
    batches = iter(torch.utils.data.DataLoader(crops, batch_size, shuffle=True, num_workers=worker_count))
    for _ in range(warmup_steps):
        next(batches)
    start = time.perf_counter()
    for _ in range(steps):
        next(batches)
    print(steps * batch_size / (time.perf_counter() - start))


if __name__ == "__main__":
    main(*sys.argv[1:])
