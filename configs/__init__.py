"""The shipped configs, installed as `openstl_llmdiff.configs`."""
