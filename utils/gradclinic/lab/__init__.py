"""What `gradclinic lab` does: fill the learner's folder, then serve it in JupyterLab."""
