"""From specs to loaded kernels: compiling, bundles and the tuning file."""
