"""The backbones that the papers compare Swin with."""
