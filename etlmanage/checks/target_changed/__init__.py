"""`target_changed`: the target has other rows than the job left there. Three checks give it."""
