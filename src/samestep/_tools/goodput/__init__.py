"""What failures cost a cluster, under each way of recovering."""
