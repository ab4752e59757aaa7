"""The one model of cost: kernels, buffers, links and their schedule. It knows no IR."""
