"""The Kubernetes engine. One Indexed Job holds a run: pod 0 has the driver, and the others are its hosts."""
