"""Files -> conversations -> tokens and masks -> packed rows, and MDS shards in and out."""
