"""What the commands share: how they are declared, their options, and how they print."""
