from shoal import uninterrupted as uninterrupted
