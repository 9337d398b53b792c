"""The quantizer of VQ-VAEs and neural codecs."""
