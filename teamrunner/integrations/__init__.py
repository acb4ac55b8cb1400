"""Teams inside other systems. Each integration needs an extra of its own."""
