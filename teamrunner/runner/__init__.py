"""TeamRunner, and the driver that carries out the commands of the core."""
