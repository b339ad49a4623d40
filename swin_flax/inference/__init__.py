"""Running a trained model. JAX is imported only when the model is a JAX one."""
