"""Size, arithmetic, latency, throughput and memory."""
