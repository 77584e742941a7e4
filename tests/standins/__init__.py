"""Stand-ins for the hardware: libcuda, libcupti, and the parts of CuPy that need a device."""
