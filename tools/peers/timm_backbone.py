"""Loads a checkpoint from the hub with timm, and saves it without its head: `MODEL OUTPUT_FILE`."""

import sys

import safetensors.torch
import timm

if __name__ == "__main__":
    model = timm.create_model(sys.argv[1].removeprefix("timm/"), pretrained=True, num_classes=0)
    safetensors.torch.save_file(model.state_dict(), sys.argv[2])
