"""The agent's dealings with the controller: starting it, staying in touch, and telling a new one of the job."""
