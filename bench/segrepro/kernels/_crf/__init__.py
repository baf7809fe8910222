"""The inner workings of `dense_crf`."""
