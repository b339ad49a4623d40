"""The arithmetic of the models: one signature for each op, and an implementation for each platform.

`reference.Ops` defines the ops in plain JAX. `cpu` and `gpu` override some of them, and `selection` chooses one.
"""

# Defined here, where flags and configs can import it without importing JAX.
KERNEL_CHOICES = ("auto", "reference", "triton")
