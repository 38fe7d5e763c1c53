"""What a step that trains keeps from call to call: gradients and the state of optimizers."""
