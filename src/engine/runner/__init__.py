"""The model runner, which executes the scheduler's output on a device."""
