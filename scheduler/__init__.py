"""What runs next. Pure: no I/O, clock or device."""
