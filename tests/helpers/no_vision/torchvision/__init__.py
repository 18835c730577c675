"""The two names that mosaicml-streaming imports for pictures. The real package ties it to one build of torch."""
