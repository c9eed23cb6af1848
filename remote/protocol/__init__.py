"""What xparl's processes say to each other, and the records and limits that they share. Data only."""
