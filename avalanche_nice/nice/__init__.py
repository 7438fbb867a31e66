"""NICE: Neurogenesis Inspired Contextual Encoding (Gurbuz, Moorman and Dovrolis, CVPR 2024)."""
