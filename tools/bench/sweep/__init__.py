"""Every public operation through every interface, at three sizes."""
