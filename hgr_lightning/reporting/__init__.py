"""Tables, charts, the HTML report and W&B logging."""
