"""Face detection, and the selection and tracking of the driver. Imports no JAX."""
