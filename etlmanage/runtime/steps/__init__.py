"""Steps, partitions and `map`, in this thread or on an executor."""
