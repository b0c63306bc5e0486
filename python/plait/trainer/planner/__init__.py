"""`plait plan`: ranks the meshes for a training run, without the cluster."""
