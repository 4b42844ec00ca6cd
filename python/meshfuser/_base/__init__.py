"""What every layer uses: data types, strides, symbolic sizes and the private names of torch."""
