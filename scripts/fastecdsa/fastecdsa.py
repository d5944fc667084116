raise ImportError(
    "fastecdsa was left out when peerd was installed, since peerd does not use it. To get it, uninstall this "
    "placeholder and install fastecdsa==2.3.2 from PyPI, which needs a C compiler and GMP's headers."
)
