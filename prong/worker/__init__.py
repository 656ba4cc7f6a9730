"""RunPod's side: its queue, its SDK, and local runs of a job."""
