"""A script that prints how many GPUs the driver shows, and after a 0 the reason.

It runs in a process of its own, so that a stuck driver can be abandoned.
"""

import ctypes


def count() -> str:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "0 no NVIDIA driver is installed"
    gpus = ctypes.c_int()
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(gpus)):
        message = ctypes.c_char_p()
        driver.cuGetErrorString(status, ctypes.byref(message))
        return f"0 the NVIDIA driver says: {(message.value or b'error %d' % status).decode()}"
    return str(gpus.value) if gpus.value else "0 the NVIDIA driver shows no GPU"


if __name__ == "__main__":
    print(count())
